"""The same two calls as each family writes them, spelled out here and not derived from the tables under test."""

import json

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "metric": {"type": "boolean"},
        "place": {"$ref": "#/$defs/Place"},
        "zip": {"anyOf": [{"type": "string", "pattern": "^[0-9]{2}$"}, {"type": "null"}]},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {
        "Place": {
            "type": "object",
            "properties": {"at": {"type": "array", "items": {"enum": ["N", 2]}, "minItems": 1, "maxItems": 2}},
            "required": ["at"],
            "additionalProperties": False,
        }
    },
}
FUNCTIONS = {"f": SCHEMA, "g": {"type": "object", "properties": {}, "additionalProperties": False}}
ARGUMENTS = {"city": 'Nî "<b>"\nx', "days": 3, "metric": True, "place": {"at": ["N", 2]}, "zip": "75"}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
PYTHON = 'f(city="Nî \\"<b>\\"\\nx", days=3, metric=True, place={"at": ["N", 2]}, zip="75")'
OBJECTS = f'{{"name": "f", "arguments": {JSON}}}', '{"name": "g", "arguments": {}}'


def each(form):
    """`form` for every argument: its key, its value, whether that is a string, and its type."""
    types = ("string", "number", "boolean", "object", "string")
    values = (it if isinstance(it, str) else json.dumps(it) for it in ARGUMENTS.values())
    return "".join(
        form.format(*it, str(it[2] == "string").lower()) for it in zip(ARGUMENTS, values, types, strict=True)
    )


def deepseek(first, second):
    calls = "".join(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>" for call in (first, second))
    return f"<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>"


SAMPLES = [
    ("hermes", "<tool_call>\n{}\n</tool_call>\n<tool_call>\n{}\n</tool_call>".format(*OBJECTS)),
    ("llama3_json", "<|python_tag|>" + "; ".join(OBJECTS).replace("arguments", "parameters")),
    ("llama3_json", "; ".join(OBJECTS).replace("arguments", "parameters")),
    (
        "qwen3_coder",
        "<tool_call>\n<function=f>\n" + each("<parameter={0}>\n{1}\n</parameter>\n") + "</function>\n</tool_call>\n"
        "<tool_call>\n<function=g>\n</function>\n</tool_call>",
    ),
    (
        "glm45",
        "<tool_call>f\n" + each("<arg_key>{0}</arg_key>\n<arg_value>{1}</arg_value>\n") + "</tool_call>\n"
        "<tool_call>g\n</tool_call>",
    ),
    (
        "glm47",
        "<tool_call>f"
        + each("<arg_key>{0}</arg_key><arg_value>{1}</arg_value>")
        + "</tool_call><tool_call>g</tool_call>",
    ),
    ("mistral", f"[TOOL_CALLS]f[ARGS]{JSON}[TOOL_CALLS]g[ARGS]{{}}"),
    ("mistral", "[TOOL_CALLS] [{}, {}]".format(*OBJECTS)),
    ("pythonic", f"[{PYTHON}, g()]"),
    ("lfm2", f"<|tool_call_start|>[{PYTHON}, g()]<|tool_call_end|>"),
    ("olmo3", f"<function_calls>{PYTHON}\ng()</function_calls>"),
    ("phi4_mini_json", "functools[{}, {}]".format(*OBJECTS)),
    (
        "gemma4",
        '<|tool_call>call:f{city:<|"|>Nî "<b>"\nx<|"|>,days:3,metric:true,place:{at:[<|"|>N<|"|>,2]},zip:<|"|>75<|"|>}'
        "<tool_call|><|tool_call>call:g{}<tool_call|>",
    ),
    (
        "deepseek_v3",
        deepseek(f"function<｜tool▁sep｜>f\n```json\n{JSON}\n```", "function<｜tool▁sep｜>g\n```json\n{}\n```"),
    ),
    ("deepseek_v31", deepseek(f"f<｜tool▁sep｜>{JSON}", "g<｜tool▁sep｜>{}")),
    (
        "deepseek_v32",
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n'
        + each('<｜DSML｜parameter name="{0}" string="{3}">{1}</｜DSML｜parameter>\n')
        + '</｜DSML｜invoke>\n<｜DSML｜invoke name="g">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    ),
    (
        "minimax_m2",
        '<minimax:tool_call>\n<invoke name="f">\n'
        + each('<parameter name="{0}">{1}</parameter>\n')
        + '</invoke>\n<invoke name="g">\n</invoke>\n</minimax:tool_call>',
    ),
    (
        "kimi_k2",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{JSON}<|tool_call_end|>"
        "<|tool_call_begin|>functions.g:1<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    ("openai", f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{JSON}"),
]
