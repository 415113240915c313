"""SmolVLM, quantized, is shown drawn words. The pictures are wide, so that each makes only five tiles."""

import anthropic
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from conftest import download
from live import KEY, live_server
from models import SMOLVLM, dequantized
from sent_images import block, data_url, part, text, user
from serve import LLM, SamplingParams

pytestmark = pytest.mark.slow

QUESTION = "What does the text in the image say?"


def drawn(words, mode="RGB", background="white"):
    image = Image.new(mode, (512, 128), background)
    ImageDraw.Draw(image).text((256, 64), words, "black", ImageFont.load_default(56), anchor="mm")
    return image


@pytest.fixture(scope="module")
def folder(quantized):
    return quantized(download(SMOLVLM))


def test_it_reads_words_through_each_client(folder):
    """The second picture has the size of the first, and is black on nothing, as a logo often is."""
    first, second = drawn("Purple Tiger"), drawn("Golden River", "RGBA", (0, 0, 0, 0))
    with live_server(folder, max_model_len=1024) as live:
        messages = [user(part(first), text(QUESTION))]
        chat = live.openai.chat.completions.create(model="tiny", messages=messages, temperature=0, max_tokens=24)
        assert "purple tiger" in chat.choices[0].message.content.lower()

        asked = user({"type": "input_image", "image_url": data_url(first)}, {"type": "input_text", "text": QUESTION})
        response = live.openai.responses.create(model="tiny", input=[asked], temperature=0, max_output_tokens=24)
        assert response.output_text == chat.choices[0].message.content
        assert response.usage.input_tokens_details.cached_tokens > chat.usage.prompt_tokens - 17

        client = anthropic.Anthropic(base_url=str(live.http.base_url), api_key=KEY, max_retries=0, timeout=300)
        messages = [user(block(second), text(QUESTION))]
        message = client.messages.create(model="tiny", messages=messages, max_tokens=24, extra_body={"temperature": 0})
        assert "golden river" in message.content[0].text.lower()


@torch.no_grad()
def test_weight_only_its_logprobs_are_transformers_on_the_dequantized_weights(folder, tmp_path):
    messages = [user({"type": "image", "image": drawn("Purple Tiger")}, text(QUESTION))]
    llm = LLM(folder, weight_only=True, dtype="float32", max_model_len=1024)
    (result,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=8, logprobs=5))
    (answer,) = result.outputs

    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = AutoProcessor.from_pretrained(folder).apply_chat_template(messages, **options)
    assert result.prompt_token_ids == inputs.pop("input_ids")[0].tolist()
    del inputs["attention_mask"]
    model = AutoModelForImageTextToText.from_pretrained(dequantized(folder, tmp_path / "plain"), dtype=torch.float32)
    ids = torch.tensor([result.prompt_token_ids + answer.token_ids[:-1]])
    expected = model(input_ids=ids, **inputs).logits[0, -len(answer.token_ids) :].log_softmax(1)
    errors = [
        abs(logprob - row[token].item())
        for row, scores in zip(expected, answer.logprobs, strict=True)
        for token, logprob in scores.top.items()
    ]
    print(answer.text, max(errors))
    assert len(errors) >= 15 and max(errors) < 1e-3
