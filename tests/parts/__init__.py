"""Real servers for the tests, on loopback or in network namespaces. A missing one skips its tests."""
