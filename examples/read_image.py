"""A question about a picture: the file named on the command line, or one drawn here."""

import sys

from PIL import Image, ImageDraw

from tercet import LLM, SamplingParams

drawn = Image.new("RGB", (512, 512), "white")
ImageDraw.Draw(drawn).text((60, 220), "INVOICE 2048", fill="black", font_size=60)
image = sys.argv[1] if len(sys.argv) > 1 else drawn
content = [{"type": "image", "image": image}, {"type": "text", "text": "What does the text say?"}]

# Without splitting, the picture is one tile, which is far quicker on a CPU.
with LLM("HuggingFaceTB/SmolVLM-256M-Instruct", mm_processor_kwargs={"do_image_splitting": False}) as llm:
    result = llm.chat([{"role": "user", "content": content}], SamplingParams(temperature=0, max_tokens=24))[0]
    print(result.outputs[0].text)
