"""Photos as people have them, through each API's own client and the chat page."""

import base64
import os
import struct
import zlib

import anthropic
import numpy as np
import ollama
import openai
import PIL.Image
import pytest

from steelyard.chat.images import ImageProcessor
from steelyard.chat.request import Image
from steelyard.engine.load import prepare
from steelyard.planner.options import Options
from support.browser import chromium
from support.seeing import picture, saved
from support.serving import NAME, serving

PHOTO = picture(64, 32)
TOKENS = 8 * 4
PNG = saved(PHOTO)


def encoded(data):
    return base64.b64encode(data).decode()


def showing(data=PNG, url=None):
    part = {"type": "image_url", "image_url": {"url": url or f"data:image/png;base64,{encoded(data)}"}}
    return [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]


@pytest.fixture(scope="module")
def pixels_of(seeing):
    text = prepare(seeing("qwen3_vl").folder, Options("cpu")).text_processor
    processor = ImageProcessor(text.vision, text.tokenizer)

    def read(data):
        image = Image(data, "photo")
        (tile,) = processor.tiles([(image, processor.frame(image))], [text.vision.sight.token_id] * TOKENS, int)
        return tile.pixels.astype(int)

    return read


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_a_photo_as_pillow_does(pixels_of, orientation):
    from PIL.ImageOps import exif_transpose

    photo = PHOTO.copy()
    photo.getexif()[0x0112] = orientation
    data = saved(photo, "WEBP", lossless=True, exif=photo.getexif())
    assert np.array_equal(pixels_of(data), exif_transpose(photo))


def test_exif_after_the_pixels_of_a_png_turns_it_too(pixels_of):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    chunk = b"eXIf" + exif.tobytes().removeprefix(b"Exif\0\0")
    data = PNG[:-12] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + PNG[-12:]
    assert np.array_equal(pixels_of(data), PHOTO.transpose(PIL.Image.Transpose.ROTATE_270))


def test_alpha_cmyk_palettes_and_16_bits_show_what_a_viewer_does(pixels_of):
    half_clear = PHOTO.convert("RGBA")
    half_clear.paste((0, 0, 0, 0), (0, 0, 32, 32))
    on_white = np.array(PHOTO)
    on_white[:, :32] = 255
    assert np.array_equal(pixels_of(saved(half_clear)), on_white)
    assert abs(pixels_of(saved(PHOTO.convert("CMYK"), "JPEG", quality=100)) - PHOTO).mean() < 2
    assert abs(pixels_of(saved(PHOTO.quantize(), "GIF")) - PHOTO).mean() < 2
    grey = np.asarray(PHOTO.convert("L"))
    assert np.array_equal(pixels_of(saved(PIL.Image.fromarray(grey.astype(np.uint16) * 257)))[..., 0], grey)


@pytest.fixture(scope="module")
def server(seeing):
    with serving(seeing("qwen3_vl").folder, context=256) as served:
        yield served


def test_every_api_shows_the_model_the_same_image(server):
    greedy = {"temperature": 0, "model": NAME}
    chat = server.chat(showing(), temperature=0, max_tokens=6)
    assert chat.usage.prompt_tokens == server.chat("What?", max_tokens=1).usage.prompt_tokens + TOKENS + 2
    expected = chat.choices[0].message.content
    assert (
        expected
        != server.chat(showing(saved(picture(64, 32, 1))), temperature=0, max_tokens=6).choices[0].message.content
    )

    url = showing()[0]["content"][0]["image_url"]["url"]
    parts = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": "What?"}]
    response = server.client.responses.create(input=[{"role": "user", "content": parts}], max_output_tokens=6, **greedy)
    assert response.output_text == expected
    later = server.client.responses.create(input="So?", previous_response_id=response.id, max_output_tokens=1, **greedy)
    assert later.usage.input_tokens_details.cached_tokens >= TOKENS

    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(PNG)}}
    turn = {"role": "user", "content": [block, {"type": "text", "text": "What?"}]}
    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
        answer = client.messages.create(messages=[turn], max_tokens=6, model=NAME, extra_body={"temperature": 0})
        assert answer.content[0].text == expected
        assert client.messages.count_tokens(messages=[turn], model=NAME).input_tokens == chat.usage.prompt_tokens

    with ollama.Client(server.url) as client:
        options = {"temperature": 0, "num_predict": 6}
        message = {"role": "user", "content": "What?", "images": [PNG]}
        assert client.chat(NAME, [message], options=options).message.content == expected
        assert client.generate(NAME, "What?", images=[PNG], options=options).response == expected
        assert "vision" in client.show(NAME).capabilities


def test_a_tools_image_is_shown_after_its_result(server):
    def prompt_tokens(content):
        messages = [{"role": "user", "content": "Look"}, {"role": "assistant", "content": "Yes"}]
        result = {"role": "tool", "tool_call_id": "a", "content": content}
        return server.chat([*messages, result], max_tokens=1).usage.prompt_tokens

    assert prompt_tokens(showing()[0]["content"]) > prompt_tokens("What?") + TOKENS + len("[an image, which follows]")


def claiming(width, height):
    """A PNG whose header has another size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (showing(PNG[:-60]), "it is damaged"),
        (showing(saved(PHOTO, "TIFF")), "not a JPEG, PNG, WebP or GIF"),
        (showing(claiming(8000, 8000)), "limit of 52,000,000 pixels"),
        (showing(claiming(60_000, 60_000)), "limit of 52,000,000 pixels"),
        (showing(claiming(4000, 2)), "over 200 times"),
        (showing(url="http://photos.invalid/cat.png"), "no URL is fetched"),
        (showing(url="file:///cat.png"), "no URL is fetched"),
        (showing(url="/photos/cat.png"), "no path is read"),
        ([showing()[0] | {"role": "system"}], "only a user or a tool"),
    ],
)
def test_a_bad_image_gets_a_400_that_names_it(server, messages, reason):
    with pytest.raises(openai.BadRequestError, match=reason) as refusal:
        server.chat(messages)
    assert refusal.value.param == "messages[0].content[0]"


def test_only_images_may_make_a_body_large(server):
    assert server.chat(showing(PNG + os.urandom(6 << 20)), max_tokens=1).usage.prompt_tokens > TOKENS
    url = f"data:image/png;base64,{encoded(PNG + os.urandom(4 << 20))}"
    turn = {"role": "user", "content": [{"type": "input_image", "image_url": url}]}
    first = server.client.responses.create(model=NAME, input=[turn], max_output_tokens=1)
    later = server.client.responses.create(model=NAME, input="So?", previous_response_id=first.id, max_output_tokens=1)
    assert later.usage.input_tokens > first.usage.input_tokens
    with pytest.raises(openai.APIStatusError, match="without its images is larger"):
        server.chat("a " * (3 << 20))


@pytest.mark.slow
def test_the_chat_page_sends_an_image_and_keeps_it(server):
    expect = pytest.importorskip("playwright.sync_api").expect
    with chromium() as browser:
        page = browser.new_page()
        page.goto(server.url)
        expect(page.locator("#attach")).to_be_visible(timeout=30_000)
        page.set_input_files("#pictures", {"name": "a.png", "mimeType": "image/png", "buffer": PNG})
        expect(page.locator("#attached canvas")).to_have_js_property("width", 64)
        page.fill("#text", "What?")
        with page.expect_response("**/chat/completions") as answered:
            page.click("#send")
        assert (
            answered.value.ok
            and answered.value.request.post_data_json["messages"][0]["content"] == showing()[0]["content"]
        )
        expect(page.locator("#stop")).to_be_hidden(timeout=30_000)
        page.reload()
        expect(page.locator(".question canvas")).to_have_js_property("width", 64, timeout=30_000)
