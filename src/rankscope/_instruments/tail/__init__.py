"""Following log files, and turning their bytes into lines and their lines into log records."""
