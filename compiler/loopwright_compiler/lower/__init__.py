"""From a schedule to the loop nests that code generation receives."""
