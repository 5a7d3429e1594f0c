"""The package's version. A driver and its workers must have the same one."""

VERSION = "0.3.0"
