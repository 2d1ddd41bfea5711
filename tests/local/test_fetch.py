import subprocess
import sys

import pytest
import trio

from tests.local import tiny
from tests.local.helpers import contents, publish, refused
from tests.support.procs import marked, until
from trio_agents.local._gguf import describe
from trio_agents.local._serve import _prepare
from trio_agents.local._sources import BadSource, choose_gguf


@pytest.mark.slow
async def test_a_cancelled_download_leaves_nothing(hub, cache, tmp_path):
    publish(hub, tiny.write_folder(tmp_path / "tiny"))
    hub.flowing.clear()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_prepare, "acme/tiny")
        await until(lambda: hub.downloads)
        assert contents(cache)
        nursery.cancel_scope.cancel()
    assert contents(cache) == marked(cache) == []


async def test_what_is_no_model_is_refused_with_what_works(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    await refused(tmp_path / "notes.txt", "not a GGUF file. A source is")
    await refused(tmp_path, "no GGUF file and no model.safetensors. A source is")
    for missing in (tmp_path / "gone", "models/gone.gguf", "gpt", ""):
        await refused(missing, "no such file or folder. A source is")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quantization_config": {}}, "quantized"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn"),
        ({"hidden_act": "gelu"}, "gelu"),
    ],
)
def test_what_would_be_converted_wrongly_is_refused(config, words, tmp_path):
    with pytest.raises(BadSource, match=words):
        describe(tiny.write_folder(tmp_path / "tiny", **config))


def test_an_unknown_tokenizer_is_refused(tmp_path):
    path = tiny.write_folder(tmp_path / "tiny") / "tokenizer.json"
    path.write_text(path.read_text().replace("ByteLevel", "Whitespace"))
    with pytest.raises(BadSource, match="tokenizers"):
        describe(path.parent)


def test_the_choice_among_gguf_files():
    names = ["m-F16.gguf", "m-BF16.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf"]
    assert choose_gguf(names) == ["m-Q4_K_M.gguf"]
    assert choose_gguf(names, "f16") == choose_gguf(names, "m-F16.gguf") == ["m-F16.gguf"]
    assert choose_gguf(["README.md"]) == []
    for arguments in [(names, "Q2"), (names[:2],)]:
        with pytest.raises(BadSource, match=r"There are: m-BF16\.gguf, m-F16\.gguf"):
            choose_gguf(*arguments)


def test_the_import_is_light_and_names_a_missing_extra():
    code = """if True:
        import sys, trio_agents.local
        assert not {"xllamacpp", "numpy", "huggingface_hub"} & set(sys.modules)
        del sys.modules["trio_agents.local"]
        sys.modules["gguf"] = None
        import trio_agents.local"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert said.endswith('pip install "trio-agents[local]"\n')
