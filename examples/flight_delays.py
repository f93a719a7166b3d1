"""A model of delays in flights.csv, fitted on half a year, with predictions that join back to the rows."""

import pandas as pd

import tallgrass as tg

flights = tg.read("flights.csv").assign(speed="distance / air_time * 60")
spring = flights.where("month <= 6 and origin in ['JFK', 'LGA']")
fit = tg.regress(spring, "arr_delay ~ dep_delay + speed + origin", missing="drop")
keys = ["time_hour", "carrier", "flight"]
tg.apply(fit, "flights.csv", "predictions.parquet", id=keys)
joined = pd.read_csv("flights.csv").merge(pd.read_parquet("predictions.parquet"), on=keys, validate="1:1")
print(fit, joined[[*keys, "arr_delay", "prediction"]], sep="\n")
