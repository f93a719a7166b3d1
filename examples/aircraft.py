"""Does an aircraft make up time in the air? A robust regression for each of the 4,000 in flights.csv."""

import numpyro
import numpyro.distributions as dist

import tallgrass as tg


def model(dep_delay, arr_delay):
    gain = numpyro.sample("gain", dist.Normal(0, 20))  # minutes, of a flight that leaves on time
    carried = numpyro.sample("carried", dist.Normal(1, 0.3))  # the share of a delay that is left on arrival
    noise = numpyro.sample("noise", dist.LogNormal(2.5, 0.5))
    numpyro.sample("seen", dist.StudentT(4, carried * dep_delay - gain, noise), obs=arr_delay)


flights = tg.read("flights.csv")
fits = tg.sample_each(model, flights, by="tailnum", missing="drop", out="runs/aircraft")
print(fits, fits.summary().xs("gain", level="parameter").nlargest(5, "q05"), sep="\n")
