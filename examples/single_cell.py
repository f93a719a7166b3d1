"""From counts in cells.h5ad to principal components in its AnnData, as scanpy would find them."""

import anndata

import tallgrass as tg

cells = tg.read("cells.h5ad").where("n_genes >= 200 and pct_mito < 20").normalize(total=1e4).log1p()
genes = tg.describe(cells).summary().sd.nlargest(2000).index
fit = tg.pca(cells[genes], k=50, scale=True, out="runs/cells")
adata = fit.to_anndata(anndata.read_h5ad("cells.h5ad", backed="r"))
print(f"{fit.rows:,} cells, {fit.filtered:,} left out", adata.obsm["X_pca"].shape)
