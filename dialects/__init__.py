"""The IR. Imported as `fusec.dialects`; it imports nothing else of fusec."""
