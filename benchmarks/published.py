"""Our EASE on Gowalla's given split, beside the published results: python benchmarks/published.py

It needs the directory `gowalla` (see data/README.md), and 14 GB of free memory.
"""

from timing import save_rows

import dbvae_lib as dv

PUBLISHED = {"plain_recall@20": 0.1765, "ndcg@20": 0.1467}  # Wei et al. (2023), in the paper on FPSR

split, model = dv.split(dv.load("gowalla"), validation=False), dv.EASE(l2=60)
ours = dv.evaluate(model.fit(split), split.test, list(PUBLISHED)).summary
row = {"dataset": "gowalla", "model": "EASE", "l2": model.l2, "device": model.device.type}
rows = [row | {"metric": name, "ours": ours[name], "published": value} for name, value in PUBLISHED.items()]
save_rows("published", rows, ["dataset", "model", "metric"])
