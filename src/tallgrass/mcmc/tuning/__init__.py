"""The warm-up that is paid once: finding the modes, tuning a kernel, and the burn-in."""
