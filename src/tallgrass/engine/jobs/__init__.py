"""From a call to its result: admission, execution, submission and loading."""
