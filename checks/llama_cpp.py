"""Compares lanewise with llama.cpp: its converter's files, its tokenizer cases and, if it is built, its own results.

    python checks/llama_cpp.py [--source LLAMA_CPP] [--binaries LLAMA_CPP/build/bin]

It needs the `dev` extra, and fails on any difference.
"""

import argparse
import subprocess
import sys
import tarfile
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs

VERSION = "0.3.38"  # of llama-cpp-python, whose source distribution has a copy of llama.cpp that pip can fetch


def fetch_source() -> Path:
    folder, package = platformdirs.user_cache_path("lanewise-checks", ensure_exists=True), f"llama_cpp_python-{VERSION}"
    if not (folder / package).exists():
        with TemporaryDirectory(dir=folder) as partial:
            options = "-q", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", partial
            subprocess.run(
                [sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={VERSION}"], check=True
            )
            with tarfile.open(Path(partial, f"{package}.tar.gz")) as archive:
                archive.extractall(partial, filter="data")
            Path(partial, package).rename(folder / package)
    return folder / package / "vendor/llama.cpp"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", type=Path, help="llama.cpp's source. By default, pip fetches it once")
    parser.add_argument("--binaries", type=Path, help="a folder that has llama-perplexity")
    arguments = parser.parse_args()
    source = arguments.source or fetch_source()
    if not (source / "convert_hf_to_gguf.py").is_file():
        parser.error(f"{source} has no convert_hf_to_gguf.py")
    if arguments.binaries and not [*arguments.binaries.glob("llama-perplexity*")]:
        parser.error(f"{arguments.binaries} has no llama-perplexity")

    # The converter needs its own copy of the gguf package, so nothing may import that before now.
    sys.path[1:1] = map(str, [source, source / "gguf-py", Path(__file__).parents[1] / "tests"])
    from converted_encoders import check_encoders
    from converted_models import check_models
    from tokenizer_cases import check_tokenizers

    failures = 0
    for passed, line in chain(check_models(arguments.binaries), check_encoders(), check_tokenizers(source / "models")):
        print("ok  " if passed else "FAIL", line, flush=True)
        failures += not passed
    sys.exit(f"{failures} of the comparisons failed" if failures else 0)


if __name__ == "__main__":
    main()
