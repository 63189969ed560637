"""`Pipeline.write`: a recipe's rows as Parquet files, part by part."""
