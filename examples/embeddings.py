"""A whitened PCA of the embeddings in train/*.parquet, saved, and applied to new/*.parquet."""

import tallgrass as tg

fit = tg.pca(tg.read("train/*.parquet")["embedding"], k=16, whiten=True)
fit.save("models/pca")

# Later, and without the training files.
print(tg.apply("models/pca", "new/*.parquet", "scores.parquet", id=["id", "lang"]))
