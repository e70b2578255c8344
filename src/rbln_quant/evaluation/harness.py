"""The conditions under which lm-evaluation-harness runs: quiet, repeatable, and with its templates in a sandbox."""

import importlib
import logging
import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import torch
from jinja2 import StrictUndefined
from jinja2.sandbox import SandboxedEnvironment

from ..errors import RblnQuantError
from ..formats.files import local_path
from ..options.groups import HubOptions
from ..progress import log

SEED = 1234  # the harness's own default
_WAY_OUT = "Install the extra for it: pip install '.[tasks]' in a clone of rbln-quant."


def require_harness() -> None:
    try:
        for module in ("lm_eval.tasks", "lm_eval.models.huggingface"):
            importlib.import_module(module)
        import datasets
    except ImportError as error:
        raise RblnQuantError(f"--tasks needs lm-evaluation-harness ({error}). {_WAY_OUT}") from None
    if int(datasets.__version__.split(".")[0]) < 4:
        raise RblnQuantError(f"datasets {datasets.__version__} can run a data set's own code. {_WAY_OUT}")


@contextmanager
def _seeded() -> Iterator[None]:
    """Some tasks shuffle their choices or sample their answers, with the global generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(gpus):
        random.seed(0)
        np.random.seed(SEED)
        torch.manual_seed(SEED)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def contained(hub: HubOptions) -> Iterator[None]:
    """The harness has no arguments for these settings, so its modules' own are changed for a while."""
    import datasets
    import lm_eval.utils

    # In the harness's own environment, a template can reach all of Python.
    sandbox = SandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
    sandbox.filters.update(lm_eval.utils.env.filters)
    settings = [
        (lm_eval.utils, "env", sandbox),
        (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),  # a request, even for a local file
    ]
    if hub.cache_dir:
        settings.append((datasets.config, "HF_DATASETS_CACHE", local_path(hub.cache_dir)))
    if hub.local_files_only:
        settings += [(module, "HF_HUB_OFFLINE", True) for module in (datasets.config, huggingface_hub.constants)]

    with ExitStack() as stack:
        for setting in settings:
            stack.enter_context(mock.patch.object(*setting))
        if not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty()):  # its bars cannot be switched off
            stack.enter_context(redirect_stderr(stack.enter_context(Path(os.devnull).open("w"))))
        # It warns of being given a loaded model, and of each long question, which we count instead.
        model_log = logging.getLogger("lm_eval.models.huggingface")
        stack.callback(model_log.setLevel, model_log.level)
        model_log.setLevel(logging.ERROR)
        stack.enter_context(redirect_stdout(sys.stderr))
        stack.enter_context(_seeded())
        yield
