"""The compiler's cache, its reports and its log, as `poplar_compiler.cc` steers them. The figures are made up."""

import hashlib
import json
import os
import shlex
import sys
import uuid
from pathlib import Path

import numpy as np

from . import _rules, config

TILE_BYTES, CYCLES = 1000, 6000


def _flag(name):
    flags = dict(flag.lstrip("-").partition("=")[::2] for flag in shlex.split(os.environ.get("TF_POPLAR_FLAGS", "")))
    return flags.get(name)


def only_compiles(settings):
    return settings.device_connection.type is config.DeviceConnectionType.PRE_COMPILE


def compile_program(settings, arguments):
    """The largest argument lies on one tile. Without remote buffers, so do all the others."""
    connection, cache = settings.device_connection, _flag("executable_cache_path")
    if only_compiles(settings) and not (cache and connection.version):
        _rules.refuse("FailedPrecondition", "Pre-compilation needs an executable cache and a version.")
    text = os.environ.get("POPLAR_ENGINE_OPTIONS", "{}")
    options, sizes = json.loads(text), [np.asarray(array).nbytes for array in arguments]
    executable = cache and Path(cache, f"{hashlib.sha1(repr([text, sizes]).encode()).hexdigest()}.poplar_exec")
    if not cache or executable.exists():
        return
    fullest = sum(sizes) if only_compiles(settings) and not connection.enable_remote_buffers else max(sizes)
    if fullest > TILE_BYTES:
        _rules.refuse("Internal", "[Poplar][Compile engine] graph_memory_allocation_error: Out of memory on tile 1")
    if options.get("autoReport.outputGraphProfile") == "true":
        folder = Path(options["autoReport.directory"], f"tf_report__{uuid.uuid4().hex}")
        folder.mkdir(parents=True)
        (folder / "profile.pop").write_text(json.dumps([2, fullest, 3]))
    executable.write_text("")


def log_run():
    if _flag("log_cycle_count") and os.environ.get("TF_CPP_MIN_LOG_LEVEL", "0") == "0":
        print(f"I poplar_executor.cc:3479] Cycle count: {CYCLES}", file=sys.stderr)
