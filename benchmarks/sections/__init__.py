"""Each module here adds sections of results/ with `benchmarks.section.section`."""
