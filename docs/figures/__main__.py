"""Draws the manual's pictures. In the repository's root: python -m docs.figures HIT-UAV/normal_json

Name pictures with --only to draw no others. `speed`, `networks` and `paths` need no data.
"""

import argparse
from pathlib import Path

from docs.figures import networks, paths, photos, speed

DIAGRAMS = {"speed": speed.draw, "networks": networks.draw, "paths": paths.draw}
PHOTOS = {
    "detections": photos.detections,
    "tiles": photos.tiles,
    "explain": photos.explain,
    "map": photos.survey_map,
    "tracks": photos.tracks,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("hit_uav", nargs="?", type=Path, help="HIT-UAV's folder that holds the whole val/")
parser.add_argument("--only", nargs="+", choices=[*DIAGRAMS, *PHOTOS], default=[*DIAGRAMS, *PHOTOS])
options = parser.parse_args()
if PHOTOS.keys() & options.only and not (options.hit_uav and (options.hit_uav / "val").is_dir()):
    parser.error("name HIT-UAV's folder that holds val/, or choose pictures that need no data with --only")
for name in options.only:
    if name in DIAGRAMS:
        DIAGRAMS[name]()
    else:
        PHOTOS[name](options.hit_uav / "val")
