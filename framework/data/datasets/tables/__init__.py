"""Reading the files of the dataset `table`. These modules need pyarrow, so they are imported only when one is built."""
