update customer set email = upper(email);
