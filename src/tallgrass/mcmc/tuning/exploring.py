"""Where the pilot begins. A few chains start on each summit, and no optimiser has touched the others."""

from functools import partial

import numpy as np

from tallgrass.mcmc.kernels.base import side_by_side, take
from tallgrass.mcmc.kernels.metric import Metric
from tallgrass.mcmc.tuning.blocks import Lanes
from tallgrass.mcmc.tuning.initial import Settlers, settle
from tallgrass.mcmc.tuning.lbfgs import Places
from tallgrass.mcmc.tuning.modes import (
    Survey,
    climbed,
    curvature,
    distinct_summits,
    holds_mass,
    nearest,
    refilled,
)
from tallgrass.mcmc.tuning.schedule import Tuning
from tallgrass.mcmc.tuning.starts import Starts
from tallgrass.streams import stream


@np.errstate(all="ignore")
def explored(
    lanes: Lanes, by_gradient: bool, starts: Starts, count: int, scouts: int
) -> tuple[Tuning, Places]:
    """Also gives the summits. Once the chains know the posterior's scale, the scouts go out again, unless the
    user has said where to start."""
    rng, settled = stream(lanes.seed, "starts"), partial(_settled, lanes, starts, by_gradient)
    found = climbed(lanes, starts, starts.of_scouts(scouts, rng))
    summits, free = distinct_summits(lanes, found, count // 2), starts.of_chains(count, rng)
    heated = (np.arange(count) % 4 < 2) & (starts.scale is not None)
    settlers, is_placed = settled(summits, Settlers.at(free, np.nan * free, heated))
    if starts.scale is not None:
        centre, widths = settlers.position[:, -1:], np.median(settlers.widths, axis=1, keepdims=True)
        centre = summits.points[:, nearest(summits, centre)] if len(summits.heights) else centre
        survey, known = Survey.around(lanes, centre, widths, scouts, rng), summits.heights
        found = side_by_side([found, climbed(lanes, starts, survey.outposts())])
        summits = distinct_summits(lanes, found, count // 2)
        position, own_widths = settlers.position[:, ::-1].copy(), settlers.widths[:, ::-1].copy()
        if shelf := survey.shelf():
            few = slice(count // 4)
            position[:, few], own_widths[:, few] = centre + shelf * survey.rays[:, few], shelf * widths / 2
        is_higher = any(summits.heights[:1] > known.max(initial=-np.inf) + 1)
        if shelf or is_higher or len(summits.heights) > len(known):
            settlers, is_placed = settled(summits, Settlers.at(position, own_widths, np.zeros(count, bool)))
    origin = nearest(summits, settlers.position)
    metric = curvature(lanes, take(summits, origin[[0]])) if is_placed and not by_gradient else None
    metric = metric or Metric(np.median(settlers.widths, axis=1, keepdims=True))
    return Tuning(settlers.position, origin, metric), summits


def _settled(
    lanes: Lanes, starts: Starts, by_gradient: bool, summits: Places, free: Settlers
) -> tuple[Settlers, bool]:
    """The first chains begin on the summits, in place of the last free ones. Also says if that held."""
    count, found = len(free.logp), len(summits.heights)
    share = count // 2 if found > 1 else max(found, found * count // 8)
    placed: Places = take(summits, np.arange(share) % max(found, 1))
    on_summits = Settlers.at(placed.points, placed.widths, np.zeros(share, bool))
    settlers = side_by_side([on_summits, take(free, np.arange(count - share))])
    settlers = lanes.each("settle", partial(settle, starts, by_gradient), settlers)
    kept = holds_mass(settlers.log_masses(), len(settlers.position))
    return take(settlers, refilled(kept)), bool(found and kept[0])
