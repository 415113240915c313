"""Command lines as they are written for vLLM, and what reaches the engine of a prompt."""

import json
import shlex
import shutil

import pytest

from fp8_format import Fp8KitError
from live import live_server
from models import BOS, EOS
from serve import LLM, SamplingParams
from serve.cli import parse_arguments
from serve.flags import read_settings


@pytest.fixture
def parsed(monkeypatch):
    for name in ("FP8KIT_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)

    def parse(line):
        monkeypatch.setattr("sys.argv", ["serve", *shlex.split(line)])
        return parse_arguments()

    return parse


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--max-model-len 32k", "max_model_len", 32_000),
        ("--max_model_len=32K", "max_model_len", 32_768),
        ("--max-model-len auto", "max_model_len", None),
        ("--max-model-len -1", "max_model_len", None),
        ("--max-num-batched-tokens 25.6k", "max_num_batched_tokens", 25_600),
        ("--kv-cache-memory-bytes 4G", "kv_cache_memory_bytes", 4 << 30),
        ("--generation-config vllm", "generation_config", "vllm"),
        (
            "--default-chat-template-kwargs.enable_thinking false",
            "default_chat_template_kwargs",
            '{"enable_thinking": false}',
        ),
        ("--chat_template a_b", "chat_template", "a_b"),
        ("-tp 8 -ep -dp 1 --async-scheduling --limit-mm-per-prompt.video 0", "tensor_parallel_size", 8),
        (
            "--speculative-config.method ngram --speculative_config.prompt_lookup_max=4",
            "speculative_config",
            '{"method": "ngram", "prompt_lookup_max": 4}',
        ),
    ],
)
def test_vllms_spellings_give_vllms_values(parsed, flags, name, value):
    for line in (f"--model m {flags}", f"m {flags}", f"{flags} m"):
        settings = read_settings(parsed(line))
        assert (settings.model, getattr(settings, name)) == ("m", value)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--model m --no-such-flag value", "unrecognized arguments: --no-such-flag"),
        ("--model m -zz 2", "unrecognized arguments: -zz"),
        ("m -dp 8", "start a server for each replica"),
        ("m --load-format dummy", "only auto or"),
        ("m --hf-overrides {}", "edit config.json"),
        ("m --mm-processor-kwargs.max_pixels 1000", "edit the processor's settings"),
        ("m --allowed-local-media-path /", "reads no local files"),
        ("m --max-model-len 1.5K", "is not a size"),
        ("--api-key m", "model is required"),
        ("--api-key secret m --served-model-name a b", "put it first"),
        ("m --api-key secret ''", "the API key is empty"),
    ],
)
def test_a_refusal_names_the_flag_at_fault(parsed, capsys, line, words):
    with pytest.raises(SystemExit):
        parsed(line)
    error = capsys.readouterr().err
    assert words in error and "secret" not in error


@pytest.mark.parametrize(
    ("line", "keys", "names"),
    [
        ("--api-key k m", ["k"], ["m"]),
        ("--api-key k l m --port 1", ["k", "l"], ["m"]),
        ("--api-key k m --served-model-name a", ["k"], ["a"]),
        ("--api-key k --served-model-name a b m", ["k"], ["a", "b"]),
        ("m --api-key k l --served-model-name a b", ["k", "l"], ["a", "b"]),
        ("--api-key k l --port 1 m", ["k", "l"], ["m"]),
    ],
)
def test_a_bare_model_never_becomes_a_key_or_a_name(parsed, line, keys, names):
    args = parsed(line)
    assert (args.model, args.api_key, args.served_model_name) == ("m", keys, names)


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ("", 100),
        ("""--limit-mm-per-prompt '{"image": 4, "video": 0}'""", 4),
        ("""--limit-mm-per-prompt '{"image": {"count": 3, "width": 512}}'""", 3),
        ("--limit-mm-per-prompt image=2,video=1", 2),
        ("--limit-mm-per-prompt.video 0", 100),
        ("--limit-mm-per-prompt.image 0", 0),
    ],
)
def test_the_count_of_images_is_read_as_in_vllm(parsed, flags, limit):
    settings = read_settings(parsed(f"m {flags}"))
    assert (settings.image_limit(), settings.language_model_only) == (limit, limit == 0)


def test_media_domains_are_whole_host_names_and_never_the_model(parsed):
    settings = read_settings(parsed("--allowed-media-domains A.example ::1 m"))
    assert (settings.model, settings.media_hosts()) == ("m", {"a.example", "::1"})
    for flags in ("--allowed-media-domains https://a.example", "--allowed-media-domains '*.example'"):
        with pytest.raises(Fp8KitError, match="whole host names"):
            read_settings(parsed(f"m {flags}"))
    for limit in ("4", "images=4", """'{"image": -1}'""", """'{"image": "4"}'"""):
        with pytest.raises(Fp8KitError, match="must give a count"):
            read_settings(parsed(f"m --limit-mm-per-prompt {limit}"))


def test_either_variable_guards_the_server_and_the_flag_replaces_both(parsed, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert parsed("m").api_key == []
    monkeypatch.setenv("VLLM_API_KEY", "v")
    assert parsed("m").api_key == ["v"]
    monkeypatch.setenv("FP8KIT_API_KEY", "f")
    assert parsed("m").api_key == ["f", "v"] and parsed("m --api-key k").api_key == ["k"]


def test_requests_are_logged_unless_a_flag_says_no(parsed):
    flags = ("", "--enable-log-requests", "--no-enable-log-requests", "--disable-log-requests")
    assert [parsed(f"m {flag}").enable_log_requests for flag in flags] == [True, True, False, False]


def test_sampling_defaults_come_from_where_the_flags_say(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": False}))

    def is_greedy(model, **settings):
        params = SamplingParams(n=4, seed=0, max_tokens=6, ignore_eos=True)
        (result,) = LLM(model, **settings).generate("a", params)
        return len({tuple(output.token_ids) for output in result.outputs}) == 1

    assert is_greedy(folder) and not is_greedy(folder, generation_config="vllm")
    assert is_greedy(tiny(), generation_config=str(folder))
    assert not is_greedy(folder, override_generation_config='{"temperature": 1}')
    for settings, words in (
        ({"generation_config": "vlm"}, "auto, vllm or a folder"),
        ({"override_generation_config": {"top_p": 2}}, "top_p must be"),
        ({"override_generation_config": {"num_beams": 2}}, "takes no 'num_beams'"),
    ):
        with pytest.raises(Fp8KitError, match=words):
            LLM(folder, **settings)


def test_a_users_text_stays_text_in_chat_and_tokenize_but_a_completion_is_raw(tiny):
    text, template = "<s>old price</s>", "<s>{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    messages = [{"role": "user", "content": text}]
    with live_server(tiny(), chat_template=template) as live:
        assert live.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == [BOS, *text.encode(), EOS]
        chat = live.openai.chat.completions.create(model="tiny", messages=messages, max_tokens=1)
        raw = live.openai.completions.create(model="tiny", prompt=text, max_tokens=1)
    assert (chat.usage.prompt_tokens, raw.usage.prompt_tokens) == (len(text) + 2, len("old price") + 2)


def test_truncation_keeps_bos_and_keeps_text_as_text(tiny):
    llm = LLM(tiny(), chat_template="<s>{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    params = SamplingParams(truncate_prompt_tokens=6, max_tokens=1)
    assert llm.generate("x" * 9000 + "abcde", params)[0].prompt_token_ids == [BOS, *b"abcde"]
    assert llm.generate("ab", params)[0].prompt_token_ids == [BOS, *b"ab"]
    (result,) = llm.chat([{"role": "user", "content": "x" * 9000 + "</s>"}], params)
    assert result.prompt_token_ids == [BOS, *b"</s>", EOS]
