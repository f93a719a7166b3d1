"""A label or an annotation of a source's rows, as a column."""

from collections.abc import Sequence

from tallgrass.data.source import UNNAMED, Source
from tallgrass.data.sources.frames import FrameSource
from tallgrass.errors import InputError
from tallgrass.store.listing import Listing


class LabelSource(FrameSource):
    """It is read whole, and known by its values."""

    def __init__(self, owner: Source, name: str) -> None:
        labels = [each or UNNAMED for each in owner.index_names]
        if name not in (*owner.annotations, *labels):
            raise InputError(f'The rows of {owner.label} have no label "{name}".')
        values = (
            owner.annotations[name]()
            if name in owner.annotations
            else owner.index().get_level_values(labels.index(name)).to_series()
        )
        super().__init__(values.reset_index(drop=True).to_frame(name), owner.label, False)
        self.locator, self.listings, self._owner = owner.locator, owner.listings, owner
        self.options = owner.options._replace(label=name)

    def current(self) -> Source:
        owner = self._owner.current()
        return self if owner is self._owner else LabelSource(owner, self.names[0])

    def watched(self, start: int, stop: int) -> Sequence[Listing]:
        return ()
