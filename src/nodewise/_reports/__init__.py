"""The text and the pages that `nodewise jobs` and `nodewise status` show of jobs and maps."""
