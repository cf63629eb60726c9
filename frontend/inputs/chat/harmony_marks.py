"""The marks of Harmony, gpt-oss's format. The table of syntaxes writes them, and the parser of replies reads them."""

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
HEADER_MARKS = (START, CHANNEL, CONSTRAIN, MESSAGE)

END = "<|end|>"
CALL = "<|call|>"
RETURN = "<|return|>"
END_MARKS = (END, CALL, RETURN)

ANALYSIS = f"{CHANNEL}analysis"
COMMENTARY = f"{CHANNEL}commentary"
FINAL = f"{CHANNEL}final"
ASSISTANT = f"{START}assistant"
JSON = f"{CONSTRAIN}json"
FUNCTIONS = "functions."
TO_FUNCTION = f"to={FUNCTIONS}"
