create table customer (
  id int primary key,
  name text not null,
  email text,
  phone text,
  spent numeric(12, 2) not null default 0
);
create table purchase (
  id bigint generated always as identity primary key,
  customer int not null references customer,
  amount numeric(12, 2) not null
);
insert into customer (id, name, email, phone)
select n, 'Customer ' || n, case when n % 100 <> 0 then 'customer' || n || '@example.com' end, '555-' || to_char(n, 'FM0000')
from generate_series(1, 2000) n;
