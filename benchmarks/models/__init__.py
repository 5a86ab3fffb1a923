"""The random models and the engines' launchers, which the benchmarks and the tests share."""
