class Shout < ActiveRecord::Migration[6.1]
  def up
    execute "update customer set email = upper(email)"
  end
end
