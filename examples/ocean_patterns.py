"""Area-weighted EOFs of monthly sea temperatures in sst/*.nc, whose land cells are missing."""

import numpy as np
import xarray as xr

import tallgrass as tg

sst = tg.read("sst/*.nc", variable="sst")
latitudes = xr.DataArray(sst.coords["lat"], {"lat": sst.coords["lat"]})
fit = tg.pca(sst, k=3, column_weights=np.cos(np.deg2rad(latitudes)), out="runs/eofs")
eofs = fit.to_xarray()  # components on (component, lat, lon), scores on (time, component)
tg.export(fit, "eofs.nc", overwrite=True)
print(eofs)
