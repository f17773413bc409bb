"""Operations for the zoo's layers, whose gradients keep less than the stock ones do."""
