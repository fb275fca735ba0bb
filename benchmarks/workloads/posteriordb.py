"""The workloads' real data, read from a copy of posteriordb."""

import json
import zipfile
from pathlib import Path

import numpy as np


def convert_election(d):
    X = np.column_stack(
        [np.ones(d["N"]), d["black"], d["female"], d["v_prev_full"], d["black"] * d["female"]]
    )
    names = ["age", "edu", "age_edu", "state", "region_full"]
    return X, {n: d[n] - 1 for n in names}, {n: d[f"n_{n}"] for n in names}, d["y"]


# workload: (data set, data -> the model's arguments)
SOURCES = {
    "eight_schools": ("eight_schools", lambda d: (d["y"], d["sigma"])),
    "earnings": ("earnings", lambda d: (d["height"], d["earn"])),
    "kidiq": ("kidiq", lambda d: (d["mom_hs"], d["mom_iq"], d["kid_score"])),
    "diamonds": ("diamonds", lambda d: (d["X"][:, 1:], d["Y"])),
    "wells": (
        "wells_data",
        lambda d: (np.column_stack([d["dist"] / 100, d["arsenic"], d["educ"] / 4]), d["switched"]),
    ),
    "seeds": (
        "seeds_data",
        lambda d: (np.column_stack([np.ones(21), d["x1"], d["x2"], d["x1"] * d["x2"]]), d["N"], d["n"]),
    ),
    "radon": (
        "radon_all",
        lambda d: (d["county_idx"] - 1, d["J"], d["log_uppm"], d["floor_measure"], d["log_radon"]),
    ),
    "election": ("election88", convert_election),
    "irt": ("irt_2pl", lambda d: (d["y"],)),
    "horseshoe": ("ovarian", lambda d: (d["x"], d["y"], d["scale_global"])),
    "spatial": (
        "traffic_accident_nyc",
        lambda d: (d["node1"] - 1, d["node2"] - 1, d["E"], d["scaling_factor"], d["y"]),
    ),
    "mixture": ("low_dim_gauss_mix", lambda d: (d["y"],)),
    "topics": ("three_men1", lambda d: (d["doc"] - 1, d["w"] - 1, d["M"], d["V"])),
    "garch": ("garch", lambda d: (d["y"], d["sigma1"])),
    "hmm": ("hmm_example", lambda d: (d["y"],)),
    "gp_poisson": ("gp_pois_regr", lambda d: (d["x"], d["k"])),
    "centred_schools": ("eight_schools", lambda d: (d["y"], d["sigma"])),
    "local_trend": ("uk_drivers", lambda d: (np.log(d["y"]) if d["y"].max() > 100 else d["y"],)),
}


def read_arguments(name, data_directory):
    """Read a workload's arguments from `data_directory`, the one that holds data/data/*.json.zip."""
    source, convert = SOURCES[name]
    with zipfile.ZipFile(Path(data_directory) / "data" / "data" / f"{source}.json.zip") as archive:
        raw = json.loads(archive.read(f"{source}.json"))
    return convert({key: np.asarray(v) if isinstance(v, list) else v for key, v in raw.items()})
