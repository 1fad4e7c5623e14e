"""Array functions that several families of operators share."""
