begin;
update customer set email = upper(email);
commit;
