"""The installed package, and its example."""

import ast
import importlib.metadata
import subprocess
import sys
from pathlib import Path

import oxccl
from oxccl import _native
from ranks import SECONDS

EXAMPLES = Path(__file__).parents[2] / "examples"
RENDEZVOUS = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, text=True, timeout=2 * SECONDS)


def test_the_example_fits_its_line_under_torchrun():
    said = python(
        "-m", "torch.distributed.run", "--nproc-per-node=2", *RENDEZVOUS, EXAMPLES / "arrays.py"
    )
    assert said == "y = 3.00 x + 2.00 on 2 ranks\nthe worst rank's loss is 0.0001\n"


def test_importing_it_starts_no_thread_and_needs_no_other_package():
    program = "import os, sys, oxccl; print(len(os.listdir('/proc/self/task')), *sys.modules)"
    threads, *modules = python("-c", program).split()
    assert (threads, {"numpy", "torch"} & set(modules)) == ("1", set())
    assert not importlib.metadata.requires("oxccl")
    assert oxccl.__version__ == importlib.metadata.version("oxccl")


def test_it_is_typed_and_the_stub_names_what_the_module_has():
    directory = Path(oxccl.__file__).parent
    assert (directory / "py.typed").exists()
    stub = ast.parse((directory / "_native.pyi").read_text())
    for declared in (node for node in stub.body if isinstance(node, ast.ClassDef)):
        names = {node.name for node in declared.body if isinstance(node, ast.FunctionDef)}
        found = vars(getattr(_native, declared.name))
        assert {n for n in names if n[0] != "_"} == {n for n in found if n[0] != "_"}
