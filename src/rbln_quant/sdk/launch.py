"""Usage: python launch.py REQUEST.json ANSWER.json

Loads this folder as a package of its own, so that nothing beside it can shadow the SDK's libraries.
"""

import importlib
import json
import sys
import traceback
import types
from pathlib import Path

if __name__ == "__main__":
    package = sys.modules["rbln_quant_sdk"] = types.ModuleType("rbln_quant_sdk")
    package.__path__ = [str(Path(__file__).resolve().parent)]
    sys.path[:] = [entry for entry in sys.path if entry not in package.__path__]
    request = json.loads(Path(sys.argv[1]).read_bytes())
    try:
        answer = getattr(importlib.import_module("rbln_quant_sdk.tasks"), request.pop("task"))(**request)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        answer = {"error": f"{type(error).__name__}: {error} ({Path(place.filename).name}, line {place.lineno})"}
    Path(sys.argv[2]).write_text(json.dumps(answer))
