"""Each module here adds pages of results/ with `benchmarks.page.page`."""
