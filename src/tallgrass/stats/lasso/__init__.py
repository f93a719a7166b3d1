"""The lasso and the elastic net."""
