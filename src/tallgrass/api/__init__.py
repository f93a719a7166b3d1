"""The public functions. Each opens its data and hands a plan to the engine."""
