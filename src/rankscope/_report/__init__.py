"""Reading runs from their journals, and showing them: on a terminal, as JSON, or as a page."""
