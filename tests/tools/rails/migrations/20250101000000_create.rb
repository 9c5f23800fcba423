class Create < ActiveRecord::Migration[6.1]
  def up
    execute "create table customer (id int primary key, name text, email text, visits int not null default 0)"
    execute "insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com')"
  end
end
