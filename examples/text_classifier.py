"""From text to a sparse classifier: which words mark a saying as one about computers?

The sayings are those of Debian's package `fortunes`, in a file for each subject.
"""

import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer

import tallgrass as tg

FOLDER = Path("/usr/share/games/fortunes")
if not FOLDER.is_dir():
    sys.exit("This needs the sayings of the package fortunes: apt-get install fortunes")

files = sorted(path for path in FOLDER.iterdir() if not path.suffix)
sayings = [(path.name, text) for path in files for text in re.split(r"(?m)^%$", path.read_text("latin-1"))]
subjects, texts = zip(*sayings, strict=True)
is_computing = np.isin(subjects, ["computers", "linux", "linuxcookie", "perl", "debian"])

vectorizer = CountVectorizer(binary=True, token_pattern=r"[a-z]{2,}")
sparse.save_npz("words.npz", vectorizer.fit_transform(texts))
words = tg.read("words.npz").normalize(1, norm="l2")
is_training = np.arange(len(texts)) % 5 > 0
training, testing = words.where(is_training), words.where(~is_training)

# Ridge keeps every word, and the lasso a few hundred.
ridge = tg.glm(training, is_computing, ridge=0.1, out="runs/ridge")
penalties = np.geomspace(0.04, 0.006, 8)
lasso = tg.lasso(training, is_computing, penalties=penalties, folds=3, family="logistic", out="runs/lasso")
for name, fit in (("ridge", ridge), ("lasso", lasso)):
    right = (fit.predict(testing).compute() > 0.5) == is_computing[~is_training]
    print(f"{name}: {np.count_nonzero(fit.coef[1:]):,} words, right on {right.mean():.1%} of new sayings")
print(f"Always answering no is right on {1 - is_computing[~is_training].mean():.1%}")
print(pd.Series(ridge.coef[1:], vectorizer.get_feature_names_out()).nlargest(10))
