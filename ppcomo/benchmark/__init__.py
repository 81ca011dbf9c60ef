"""`ppcomo benchmark`. Each module in `suites/` is a suite, whose `run(request)` returns a table."""
