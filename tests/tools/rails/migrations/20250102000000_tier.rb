class Tier < ActiveRecord::Migration[6.1]
  def up
    execute "alter table customer add tier text"
    execute "update customer set tier = 'basic'"
  end
end
