"""PDF and TIFF files, page by page, from Python, `generate` and `batch`."""

import io
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tercet
from tercet import LLM, InvalidRequestError, document_pages
from tercet.frontend.inputs import documents
from tercet.frontend.inputs.vision import pages
from tercet.frontend.inputs.vision.nemotron_parse import DEVIATION, MEAN
from tercet.frontend.inputs.vision.processor import ImageProcessor
from tests.checkpoints import tiny_checkpoint, tiny_tokenizer
from tests.frontend.command_line import read_records, write_lines
from tests.frontend.scripted import engine_info, scripted_engine
from tests.vision_checkpoints import vision_checkpoint

COLOURS = ["red", "lime", "blue"]
BLOCKS = "<x_0.25><y_0.0>{}<x_0.75><y_0.5><class_Title><x_0.3><y_0.9>7<x_0.4><y_1.0><class_Page-footer>"
FLAT = "-o", "out", "--format", "flat"


def document(format="PDF", size=(30, 60), **options):
    first, *rest = (Image.new("RGB", size, colour) for colour in COLOURS)
    first.save(file := io.BytesIO(), format, save_all=True, append_images=rest, **options)
    return file.getvalue()


def encrypted():
    """Its keys match no empty password."""
    keys = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <%b> /U <%b> >>" % (b"ab" * 32, b"cd" * 32)
    return document().replace(b"/Root", keys + b" /Root")


@pytest.fixture
def reader(no_model):
    """The command line, over a Nemotron Parse that writes the colour of each page's middle as its title."""
    tokenizer = tiny_tokenizer()
    page = {"model_type": "nemotron_parse", "encoder": "image", "image_shape": (3, 128, 128), "image_tokens": 4}
    no_model.engine, core = scripted_engine(tokenizer, decoder_prompt=[2, 0], max_images=1, max_num_seqs=1, **page)

    def answer(request):
        middle = np.frombuffer(request.images[0], "<f4").reshape(3, 128, 128)[:, 64, 64] * DEVIATION + MEAN
        text = BLOCKS.format(COLOURS[middle.argmax()])
        core.emit(tokenizer.encode(text, add_special_tokens=False), request=request.id)
        core.end("stop", request=request.id)
        core.finish(request=request.id)

    core.on_submit, no_model.core = answer, core
    Path("a.pdf").write_bytes(document())
    return no_model


def titles(name="out"):
    return {id_: record["blocks"][0]["text"] for id_, record in read_records(name).items() if "blocks" in record}


def test_python_reads_pages_in_order_and_draws_each_only_in_its_turn(reader, monkeypatch):
    drawn, render = [], pages._render
    monkeypatch.setattr(pages, "_render", lambda page, scale: drawn.append(page.number) or render(page, scale))
    llm = LLM._over(reader.engine)
    results = llm.read_pages("a.pdf")
    first = next(results)
    assert drawn == [1] and first.image_size == (64, 128)  # enlarged to fill the canvas
    for each in ([first, *results], llm.read_pages(document("TIFF"))):
        assert [(result.index, tercet.document_blocks(result)[0].text) for result in each] == [*enumerate(COLOURS)]
    assert "blue" in llm.generate({"multi_modal_data": {"image": document_pages("a.pdf")[2]}})[0].outputs[0].text
    with pytest.raises(InvalidRequestError, match="read_pages"):
        llm.generate({"multi_modal_data": {"image": "a.pdf"}})


def test_a_fax_gets_square_pixels(reader):
    results = LLM._over(reader.engine).read_pages(document("TIFF", (60, 49), dpi=(204, 98)))
    assert {result.image_size for result in results} == {(60, 102)}


@pytest.mark.parametrize(
    ("content", "cause"), [(encrypted(), "is encrypted"), (document()[:300], "damaged PDF"), (b"II*\0junk", "damaged")]
)
def test_a_file_that_cannot_be_opened_says_why(content, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        document_pages(content)


def test_the_number_of_pages_is_limited(monkeypatch):
    monkeypatch.setattr(documents, "MAX_PAGES", 2)
    for format in ("PDF", "TIFF"):
        with pytest.raises(InvalidRequestError, match="over 2 pages"):
            document_pages(document(format))


@pytest.mark.parametrize(
    ("family", "shape", "more", "expected"),
    [
        ("donut", (3, 64, 48), {}, (32, 64)),  # inside its canvas
        ("trocr", (3, 32, 32), {}, (32, 64)),  # no side is enlarged
        ("idefics3", (3, 48, 48), {}, (48, 96)),  # its longest edge
        ("qwen3_vl", (3, 8, 8), {"max_image_tokens": 32}, (32, 64)),  # its area
    ],
)
def test_a_page_is_drawn_at_the_size_that_the_model_wants(family, shape, more, expected):
    folder = (vision_checkpoint if more else tiny_checkpoint)(family)
    processor = ImageProcessor(engine_info(None, model_type=family, image_shape=shape, **more), folder, False)
    (page, *_) = document_pages(document(size=(300, 600)))
    with pages.open_page(page, processor._page_scale, 10**6) as picture:
        assert picture.size == expected


def test_generate_prints_each_page(reader):
    assert reader("generate", "m", "--image", "a.pdf") == 0
    assert reader.out == "\n".join(f"[page {n}]\n{BLOCKS.format(name)}\n" for n, name in enumerate(COLOURS, 1))
    assert reader("generate", "m", "--image", "a.pdf", "--json") == 0
    assert [json.loads(line)["index"] for line in reader.out.splitlines()] == [0, 1, 2]
    assert "one document at a time" in reader.refusal("generate", "m", "--image", "a.pdf", "a.pdf")


def test_a_batch_has_a_row_for_each_page_and_a_bad_file_fails_alone(reader):
    Path("in").mkdir()
    files = {"a.PDF": document(), "b.tif": document("TIFF"), "locked.pdf": encrypted(), "torn.pdf": document()[:300]}
    for name, content in files.items():
        Path("in", name).write_bytes(content)
    Image.new("RGB", (9, 9), "red").save("in/one.tif")
    assert reader("batch", "m", "-i", "in", *FLAT) == 3
    each_page = {f"{name}#page={n}": colour for name in ("a.PDF", "b.tif") for n, colour in enumerate(COLOURS, 1)}
    assert titles() == each_page | {"one.tif": "red"}
    records = read_records()
    assert "encrypted" in records["locked.pdf"]["error"]["message"] and "damaged" in str(records["torn.pdf"])
    second = records["a.PDF#page=2"]
    assert (second["page"], second["page_size"], second["blocks"][0]["box"]) == (2, [64, 128], [0, 0, 64, 64])


def test_a_batch_resumes_in_the_middle_of_a_file(reader):
    words = "batch", "m", "-i", "a.pdf", *FLAT
    assert reader(*words) == 0
    whole = titles()
    Path("out").write_text(Path("out").read_text().splitlines(keepends=True)[0])
    assert reader(*words) == 0
    assert titles() == whole and len(whole) == 3 and len(reader.core.requests) == 3 + 2
    Path("a.pdf").write_bytes(document(size=(40, 40)))
    assert "its prompt changed" in reader.refusal(*words)


def test_a_line_may_name_a_document(reader):
    chat = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.pdf"}}]}]
    write_lines("in", {"id": "x", "image": "a.pdf", "metadata": 5}, {"messages": chat}, {"image": ["a.pdf"] * 2})
    assert reader("batch", "m", "-i", "in", *FLAT) == 3
    assert titles() == {f"{id_}#page={n}": colour for id_ in "x2" for n, colour in enumerate(COLOURS, 1)}
    assert read_records()["x#page=3"]["metadata"] == 5 and "several documents" in reader.err


def test_the_example_writes_one_markdown_file(reader, monkeypatch):
    monkeypatch.setattr(tercet, "LLM", lambda model: LLM._over(reader.engine), raising=False)
    monkeypatch.setattr("sys.argv", ["", "a.pdf", "a.md"])
    runpy.run_path(str(Path(__file__).parents[3] / "examples/pdf_to_markdown.py"), run_name="__main__")
    assert Path("a.md").read_text() == "".join(f"<!-- page {n} -->\n\n{name}\n\n" for n, name in enumerate(COLOURS, 1))
