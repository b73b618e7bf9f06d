"""
A synthetic table
=================

A density draws new rows that keep a table's labels, integers and missing cells. The draws carry
no privacy guarantee. The data are the diabetes patients of Efron, Hastie, Johnstone and Tibshirani.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

from skot import ICNNTransport, compare_samples

patients = load_diabetes(as_frame=True, scaled=False).data
table = patients[["age", "bmi", "s3", "s4"]].rename(columns={"s3": "HDL", "s4": "ratio"})
table["group"] = patients["sex"].map({1: "first", 2: "second"})
table["bmi"] = table["bmi"].mask(table.index % 8 == 0)
known, held_out = train_test_split(table, random_state=0)

density = ICNNTransport(random_state=0).set_output(transform="pandas").fit(known)
draws = density.sample(len(known), random_state=0)
print(draws.head())
print(f"AUC against held-out rows: {compare_samples(draws, held_out, random_state=0).auc:.2f}")

_, axes = plt.subplots(1, 2, figsize=(8, 3.6), sharex=True, sharey=True, layout="constrained")
for ax, rows, title in zip(axes, (known, draws), ("real rows", "draws")):
    for label, part in rows.groupby("group"):
        ax.scatter(part["HDL"], part["ratio"], s=12, alpha=0.6, label=f"{label} group")
    ax.set(title=title, xlabel="HDL")
axes[0].set_ylabel("total cholesterol / HDL, mostly rounded")
axes[0].legend()
plt.show()
