alter table customer add tier text;
update customer set tier = 'basic';
