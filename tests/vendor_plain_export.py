"""Usage: python vendor_plain_export.py CALLS.json. Prints how each call of the vendor's own from_pretrained ended."""

import json
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "src" / "rbln_quant"))


def main():
    from sdk import float_operators, operators, stand_in

    stand_in.install("RBLN-CA22", 1)
    operators.register(operators.VENDOR_NAMESPACE)
    float_operators.register()
    import optimum.rbln

    endings = []
    for folder, class_name, options in json.loads(Path(sys.argv[1]).read_text()):
        try:
            getattr(optimum.rbln, f"RBLN{class_name}").from_pretrained(folder, export=True, rbln_config=options)
            endings.append("exported")
        except Exception as error:
            endings.append(f"{type(error).__name__}: {error}")
    print(json.dumps(endings))


if __name__ == "__main__":
    main()
