"""What the parent does beside a worker's start."""

import subprocess
import sys
import threading

import psutil

from smidgen import ModelConfig
from smidgen.engine.replica import placement, read_ahead
from smidgen.system import host
from support.server import wait_for


def test_early_workers_go_to_the_first_model_and_no_other_is_left(tmp_path):
    others = set(psutil.Process().children())
    with placement.early_workers(3):
        dead, alive, _ = sorted(set(psutil.Process().children()) - others, key=lambda child: child.pid)
        dead.kill()
        wait_for(lambda: any(process.has_ended for process, _ in placement._early))
        [worker] = placement.OnThisMachine(ModelConfig(model="a/b"), tmp_path, placement.Spot()).start()
    assert set(psutil.Process().children()) - others == {alive}
    worker.socket.close()
    worker.process.wait()


def test_early_workers_that_a_failed_model_leaves_end_with_the_loading(tmp_path):
    script = f"""
import psutil
from smidgen import ModelConfig, Predictor
from smidgen.engine.replica.placement import early_workers
from smidgen.server.dataplane import DataPlane
from smidgen.server.loading import load_all
plane = DataPlane([Predictor("first", ModelConfig(model={str(tmp_path / "absent")!r}))], {{}})
with early_workers(1):
    load_all(plane)
    print(list(plane.failures), psutil.Process().children())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout == "['first'] []\n"


def test_reading_ahead_is_bounded(tmp_path, monkeypatch):
    stopped = threading.Event()
    assert read_ahead.read_ahead(tmp_path, stopped) == 0
    for shard in (1, 2):
        (tmp_path / f"model-0000{shard}-of-00002.safetensors").write_bytes(bytes(1000))
    (tmp_path / "pytorch_model.bin").write_bytes(bytes(1000))
    monkeypatch.setattr(read_ahead, "_PIECE_BYTES", 100)
    assert read_ahead.read_ahead(tmp_path, stopped) == 2000
    monkeypatch.setattr(host, "spare_bytes", lambda: 2400)
    assert read_ahead.read_ahead(tmp_path, stopped) == 1200
    stopped.set()
    assert read_ahead.read_ahead(tmp_path, stopped) == 0


def test_spare_memory_is_within_the_containers_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("5000")
    (tmp_path / "memory.stat").write_text("file 3000\nanon 1000\n")
    assert host.spare_bytes() == 4000


def test_a_tokenizer_needs_no_torch(tiny_llama):
    script = f"""
import sys, pathlib
from smidgen.engine.text import tokenizer
tokenizer.keep_torch_from_transformers()
import transformers.models.qwen2_vl.image_processing_pil_qwen2_vl
print(tokenizer.Tokenizer(pathlib.Path({str(tiny_llama)!r})).encode("ab")[-2:], "torch" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("[97, 98] False\n", "")
