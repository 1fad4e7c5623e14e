"""`blobflow db`: looking into data sets, checking them and converting them."""
