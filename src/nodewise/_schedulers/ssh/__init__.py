"""Machines that the user's own ssh reaches: those that the user names, or those of a PBS, LSF or Grid Engine job."""
