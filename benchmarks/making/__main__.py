import argparse
import tempfile
from pathlib import Path

from benchmarks import making
from benchmarks.making import pictures, prompted, stamp_questions, videos

BENCHMARKS = {
    "ocr": pictures.ocr,
    "faces": pictures.faces,
    "concepts": pictures.concepts,
    "leaks": pictures.leaks,
    "shots": videos.shots,
    "video_captions": videos.captions,
    "templates": stamp_questions.train_and_test,
    "translate": prompted.translate,
    "instructions": prompted.instructions,
    "server": prompted.server,
}

parser = argparse.ArgumentParser(description=making.__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("names", nargs="+", choices=BENCHMARKS)
parser.add_argument("--keep", type=Path, help="A folder for the results, to look at their review pages.")
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as temporary:
    for name in arguments.names:
        print(f"== {name}", flush=True)
        folder = Path(arguments.keep or temporary).absolute() / name
        folder.mkdir(parents=True)
        BENCHMARKS[name](folder)
