import json

import pytest

from gpulse.agent.run import report_once
from tests.support.nvml import FakeNvml
from tests.support.vllm_process import VllmProcess

CONFIG = json.dumps({"architectures": ["GptOssForCausalLM"], "quantization_config": {"quant_method": "mxfp4"}})
TORCH = "__version__ = '2.8.0+cu128'\ndebug = False\ncuda: Optional[str] = '12.8'\nhip: Optional[str] = None\n"
CACHED = {"hf/hub/models--org--model/refs/main": "abc\n", "hf/hub/models--org--model/snapshots/abc/config.json": CONFIG}


class WithTorch(VllmProcess):
    def _install(self, script, version):
        packages = super()._install(script, version)
        (packages / "torch").mkdir()
        (packages / "torch" / "version.py").write_text(TORCH)
        return packages


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"org/model/config.json": CONFIG}, ("GptOssForCausalLM", "mxfp4")),
        (CACHED, ("GptOssForCausalLM", "mxfp4")),
        ({"org/model/config.json": "[1"}, (None, None)),
    ],
)
def test_the_build_and_the_models_config_are_read_from_the_engines_files(tmp_path, monkeypatch, files, expected):
    for name, value in FakeNvml(tmp_path / "nvml").env.items():
        monkeypatch.setenv(name, value)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    with WithTorch(tmp_path, env={"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": ""}) as vllm:
        [engine] = [engine for engine in report_once().engines if engine.pid == vllm.pid]
    assert (engine.torch_version, engine.cuda_version) == ("2.8.0+cu128", "12.8")
    assert (engine.architecture, engine.quantization) == expected
