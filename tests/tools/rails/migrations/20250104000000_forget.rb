class Forget < ActiveRecord::Migration[6.1]
  disable_ddl_transaction!

  def up
    execute "create index concurrently customer_email on customer (email)"
    execute "alter table customer drop name"
  end
end
